import com.fasterxml.jackson.databind.ObjectMapper;
import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.ConnectionFactory;
import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.Properties;
import java.util.concurrent.atomic.AtomicLong;

/** Debezium's engine: the benchmarks' peer, and the oracle for the format debezium. */
public class Peer {
    interface Sink {
        void send(List<ChangeEvent<String, String>> batch) throws Exception;
    }

    public static void main(String[] args) throws Exception {
        URI database = URI.create(args[0]);
        String[] login = database.getUserInfo().split(":", 2);

        Properties settings = new Properties();
        settings.put("name", "peer");
        settings.put("topic.prefix", "peer");
        settings.put("connector.class", "io.debezium.connector.postgresql.PostgresConnector");
        settings.put("offset.storage", "org.apache.kafka.connect.storage.MemoryOffsetBackingStore");
        settings.put("database.hostname", database.getHost());
        settings.put("database.port", String.valueOf(database.getPort()));
        settings.put("database.dbname", database.getPath().substring(1));
        settings.put("database.user", login[0]);
        settings.put("database.password", login.length > 1 ? login[1] : "");
        settings.put("plugin.name", "pgoutput");
        settings.put("slot.name", args[3]);
        settings.put("publication.name", args[4]);
        settings.put("snapshot.mode", "no_data");
        settings.put("tombstones.on.delete", "false");
        settings.put("converter.schemas.enable", "false");
        for (int i = 5; i < args.length; i++) {
            String[] pair = args[i].split("=", 2);
            settings.put(pair[0], pair[1]);
        }

        Sink sink = switch (args[1]) {
            case "count" -> counter();
            case "print" -> printer();
            default -> publisher(args[1], args[2]);
        };
        DebeziumEngine.create(Json.class, Json.class, Json.class).using(settings).notifying((batch, committer) -> {
            try {
                sink.send(batch);
            } catch (Exception error) {
                throw new IllegalStateException(error);
            }
            for (var change : batch) {
                committer.markProcessed(change);
            }
            committer.markBatchFinished();
        }).build().run();
    }

    static Sink counter() {
        AtomicLong count = new AtomicLong();
        return batch -> System.out.println("events " + count.addAndGet(batch.size()));
    }

    /** A line of JSON for each record, with its key, its value and its headers' values as text. */
    static Sink printer() {
        ObjectMapper json = new ObjectMapper();
        return batch -> {
            for (var change : batch) {
                var line = json.createObjectNode().put("topic", change.destination());
                var headers = line.put("key", change.key()).put("value", change.value()).putObject("headers");
                change.headers().forEach(header -> headers.put(header.getKey(), String.valueOf(header.getValue())));
                System.out.writeBytes((line + "\n").getBytes(StandardCharsets.UTF_8));
            }
            System.out.flush();
        };
    }

    /** Persistent messages, and one wait for confirms per batch. */
    static Sink publisher(String url, String exchange) throws Exception {
        ConnectionFactory broker = new ConnectionFactory();
        broker.setUri(url);
        Channel channel = broker.newConnection().createChannel();
        channel.confirmSelect();
        AMQP.BasicProperties persistent = new AMQP.BasicProperties.Builder().deliveryMode(2).build();
        return batch -> {
            for (var change : batch) {
                byte[] body = change.value().getBytes(StandardCharsets.UTF_8);
                channel.basicPublish(exchange, change.destination(), persistent, body);
            }
            channel.waitForConfirmsOrDie(30_000);
        };
    }
}
